"""Only pretrained backbones need it, and `make gpu-check` downloads none."""
