"""Writing and reading PowerInfer's files. See docs/powerinfer.md."""
