"""The programs that run a verifier, behind one interface."""

from .interface import Engine, EngineSettings, Failure, Segment, open_engine

__all__ = ["Engine", "EngineSettings", "Failure", "Segment", "open_engine"]
