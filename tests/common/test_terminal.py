from types import SimpleNamespace

from longtail.common import terminal


def test_piped_progress_is_a_line_after_ten_seconds_and_then_each_minute(monkeypatch, capsys):
    seconds = iter(range(1000))
    monkeypatch.setattr(terminal, "time", SimpleNamespace(monotonic=lambda: next(seconds)))
    with terminal.progress("Features", 5000, done=1000) as advance:
        for _ in range(100):
            advance(20)
    assert capsys.readouterr().err.splitlines() == [
        "Features: 1,200/5,000 images, 20/s, 0:03:10 left",
        "Features: 2,400/5,000 images, 20/s, 0:02:10 left",
    ]
