"""The table of other trainers' formats, in which a cache can be written out."""

# Each one's `CacheFormat` class as `module:name`, so that listing the table needs no torch.
CACHE_FORMATS = {
    "speculators": f"{__name__}.speculators:Speculators",
    "specforge": f"{__name__}.specforge:SpecForge",
    "modelopt": f"{__name__}.modelopt:ModelOpt",
}
