from tests.support.commands import DOUBLE, write


def test_bars_show_only_in_a_terminal_and_stay_out_of_the_json(cli, monkeypatch):
    write("s.yaml", DOUBLE, "sweep: {factor: [1, 2]}")
    assert cli("run s.yaml --json").err == ""
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    done = cli("run s.yaml --json")
    assert ("Runs" in done.err, "2/2" in done.err, len(done.json)) == (True, True, 2)
