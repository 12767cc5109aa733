def test_an_option_that_would_do_nothing_is_refused(cli, photo_run, photo_set, tmp_path):
    folders = photo_set.parent / "source"
    for data in (photo_set, folders):
        cli("eval", photo_run, "--data", data, "--cache-gb", "1", fails="--cache-gb limits a local copy")
    cli("eval", photo_run, "--data", folders, "--cache", tmp_path, "--cache-gb", "1", fails="Leave it out")
    cli("eval", photo_run, "--data", folders, "--label-column", "kind", fails="--label-column")
    cli("eval", photo_run, "--data", photo_set, "--class-depth", "1", fails="no effect")
    cli("suggest", photo_run, folders, "--count", "1", "--cache", tmp_path, fails="--data names")
