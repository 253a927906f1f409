"""How a device with memory of its own can fail where the CPU would not."""


class DeviceError(Exception):
    """The device cannot be used, or has failed. The message says why."""


class DeviceFull(DeviceError):
    """Its memory, or the host's pinned memory, has run out. It still works."""
