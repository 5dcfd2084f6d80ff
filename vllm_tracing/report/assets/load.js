// Inflates the data, and only then runs the page's script, which the policy knows by its hash.

// The address says what is in view, so a reload must not scroll back to where the page was.
history.scrollRestoration = "manual";

(async () => {
  const data = document.getElementById("data");
  const text = atob(data.textContent);
  data.remove();
  const bytes = new Uint8Array(text.length).map((_, i) => text.charCodeAt(i));
  const inflated = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  window.reportData = await new Response(inflated).json();
  const script = document.createElement("script");
  script.text = document.getElementById("code").textContent;
  document.getElementById("code").replaceWith(script);
})().catch((error) => {
  document.getElementById("loading").textContent = `This report cannot be opened. Is the file whole? ${error}`;
});
