"""The backend for TorchScript, exported programs, AOTInductor packages and `nn.Module`s."""
