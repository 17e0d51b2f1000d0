from bench import chart


def test_the_chart_shows_the_figures_on_its_page():
    """If not, run `python -m bench.chart`."""
    assert chart.CHART.read_text() == chart.draw(chart.PAGE.read_text())
