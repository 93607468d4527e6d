"""What users would run otherwise. Each .txt file is an environment for some of them."""
