import json

HOSTILE = ["<b>x", "=1+1", "a_b%", "蘭", "[red]x"]


def test_bench_names_the_limit(cli, photo_set):
    words = ("bench", "dive", "--data", photo_set, "--json", "--seconds", "0", "image_size=32", "batch_size=8")
    found = json.loads(cli(*words).out)
    assert found["limit"] == min(("loader", "model"), key=lambda part: found[f"{part}_images_per_s"])
    assert found["advice"]
    assert found["estimated_seconds"] > 90 * 64 / found["end_to_end_images_per_s"]
    assert json.loads(cli(*words, "--only", "loader").out)["model_images_per_s"] is None
