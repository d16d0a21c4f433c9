"""Counts the visitors in a log, slowly. To see why, run `perftap record -- python slow.py`."""

import json


def read_log() -> list[str]:
    return [json.dumps({"user": f"user-{number % 5000}", "page": number}) for number in range(60_000)]


def count_visitors(log: list[str]) -> int:
    seen = []
    for line in log:
        user = json.loads(line)["user"]
        if user not in seen:
            seen.append(user)
    return len(seen)


if __name__ == "__main__":
    print(count_visitors(read_log()), "visitors")
