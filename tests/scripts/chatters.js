console.warn("said", 7);
setTimeout(() => {
  throw new Error("thrown later");
});
await fetch("no-such-file");
