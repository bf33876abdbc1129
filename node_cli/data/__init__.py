"""Tables, scenarios and images."""
