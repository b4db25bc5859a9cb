"""Whether a build still gives the same logits."""
