"""What the stages of dvc.yaml do. The scripts under stages/ only call these."""
