"""What a study computes from its trained models. Nothing here reads a stored run or draws."""
