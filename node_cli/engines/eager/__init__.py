"""The torch engine: any device, any module, every feature. It defines what native must compute."""
