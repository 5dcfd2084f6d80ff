"""Whether advice helps: stage a loss, do what the victim's trace says, and stage it again."""
