from tests.waits.readers import scene

__all__ = ["scene"]
