"""Everything that touches ComfyUI's internals. It patches clones through the host's hooks and replaces no global."""
