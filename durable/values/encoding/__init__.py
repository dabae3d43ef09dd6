"""How the codec turns a value into JSON, and back."""
