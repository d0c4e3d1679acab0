from tests.admission.conftest import lab

__all__ = ["lab"]
