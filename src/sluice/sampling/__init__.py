"""The host side of sampling: the options of a request, its slot on the device, and token masks."""
