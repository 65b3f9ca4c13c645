"""FreeInv: inversion of a latent to noise, and prompt-based editing while it is denoised again."""
