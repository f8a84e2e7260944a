"""Back ends that apply a `Program` to many tensors. None of them knows an optimizer by name."""
