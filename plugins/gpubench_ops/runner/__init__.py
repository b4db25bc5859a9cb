"""What every suite measures with: a job goes in, and a result comes out."""
