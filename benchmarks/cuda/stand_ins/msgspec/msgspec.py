"""Only reading COCO files or an evaluation back needs it, and `make gpu-check` does neither."""


class Meta:
    def __init__(self, **limits):
        self.limits = limits
