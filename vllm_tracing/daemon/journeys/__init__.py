"""Pure logic: records in, finished journeys and their causes out."""
