"""LoRA and DoRA adapters: their configuration, initialisation and arithmetic."""
