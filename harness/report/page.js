// Draws each chart, and hides the curves of a run whose box is cleared.
const style = getComputedStyle(document.documentElement);
const colour = (name) => style.getPropertyValue(name).trim();
const charts = [...document.querySelectorAll("[data-figure]")];
const ticks = { ticks: "outside", ticklen: 4, tickcolor: colour("--rule") };
const axis = { ...ticks, gridcolor: colour("--rule"), zeroline: false, automargin: true };

for (const chart of charts) {
  const { data, layout } = JSON.parse(chart.dataset.figure);
  const shared = {
    margin: { l: 44, r: 14, t: 8, b: 38 },
    font: { family: style.fontFamily, size: 11, color: colour("--faint") },
    paper_bgcolor: colour("--card"),
    plot_bgcolor: colour("--card"),
    showlegend: Boolean(layout.showlegend),
    legend: { orientation: "h", x: 0, y: 1.02, yanchor: "bottom" },
    hovermode: "x unified",
    hoverlabel: { namelength: 40, bordercolor: colour("--rule"), font: { color: colour("--ink") } },
    xaxis: { ...axis, ...layout.xaxis, showgrid: false, linecolor: colour("--faint") },
    yaxis: { ...axis, ...layout.yaxis, exponentformat: "e", hoverformat: ".5~g" },
  };
  Plotly.newPlot(chart, data, shared, { displayModeBar: false, responsive: true });
}

for (const box of document.querySelectorAll("[data-run]")) {
  box.addEventListener("change", () => {
    for (const chart of charts) {
      const place = chart.data.findIndex((trace) => trace.meta === Number(box.dataset.run));
      if (place >= 0) Plotly.restyle(chart, { visible: box.checked }, [place]);
    }
  });
}
