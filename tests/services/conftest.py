from tests.support.readers import scene

__all__ = ["scene"]
