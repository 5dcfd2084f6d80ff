import pytest

pytest.register_assert_rewrite("tests.real_model.ranks")
