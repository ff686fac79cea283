"""Kernel matrices that outgrow a process: tiles on disk, on several devices and on a cluster."""
