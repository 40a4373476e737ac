"""What an exported, quantised or tuned model loses and gains."""
