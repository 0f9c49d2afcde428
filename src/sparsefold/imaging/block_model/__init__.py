"""The image model for block measurements: compression, upsampling, denoising and inpainting."""
