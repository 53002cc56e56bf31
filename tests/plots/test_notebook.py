"""What a cell shows, in a real kernel."""

import pytest

pytestmark = pytest.mark.slow

SLOW_FIT = """
import time, dask.array as da, numpy as np
from gpu_pca import PCA, plots
X = np.random.default_rng(0).normal(size=(60, 4))
slowly = da.from_array(X, chunks=(20, 4)).map_blocks(lambda rows: time.sleep(1.2) or rows, meta=X[:0])
pca = PCA(2).fit(slowly)
"""


def test_a_notebook_shows_plots_a_bar_and_a_short_report():
    nbformat, nbclient = pytest.importorskip("nbformat"), pytest.importorskip("nbclient")
    sources = [SLOW_FIT, "plots.scores(pca, X)", "pca.report_"]
    notebook, sent = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources))), []

    class Client(nbclient.NotebookClient):
        def process_message(self, message, *rest):
            sent.append(message["content"].get("data", {}).get("text/html", ""))
            return super().process_message(message, *rest)

    Client(notebook, timeout=200).execute()
    fit, plot, report = ([output["data"] for output in cell.outputs] for cell in notebook.cells)
    assert any("<progress" in markup for markup in sent) and all(shown == {"text/html": ""} for shown in fit)
    assert len(plot) == 1 and "image/png" in plot[0]
    assert report[0]["text/plain"].startswith("FitReport(solver=") and len(report[0]["text/plain"]) < 160
