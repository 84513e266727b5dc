"""Many runs: local workers and Slurm."""
