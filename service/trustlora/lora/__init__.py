"""LoRA adapters: their factors, weighted mixes of them, and PEFT's file format."""
