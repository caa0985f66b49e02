"""The guard alone: nothing here makes a client, or connects."""

import pytest

from kvstore.shared.bucket import check_credentials
from kvstore.wire.errors import InvalidInput


@pytest.mark.parametrize(
    ("given", "lacking"),
    [
        ("AWS_ACCESS_KEY", "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"),
        ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"),
        ("AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN"),
        ("AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"),
    ],
)
def test_half_a_set_of_credentials_is_refused_with_the_other_half(given, lacking):
    names = lacking.split(" and ")
    for rest in ({}, dict.fromkeys(names, " ")):
        with pytest.raises(InvalidInput, match=f"set {lacking}$"):
            check_credentials({given: "value"} | rest)
    check_credentials(dict.fromkeys([given, *names], "value"))
