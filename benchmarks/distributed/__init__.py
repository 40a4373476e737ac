"""What sending gradients in 16 bits keeps, saves and costs."""
