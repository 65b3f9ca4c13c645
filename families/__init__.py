"""Model family detection and properties: context dimension, token order, noise schedule and mask inputs."""
