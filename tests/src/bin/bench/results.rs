//! What was measured, as a table and as a chart.

/// The chart shows the measurements whose names contain one of these: the daemons' memory and CPU time, and latencies
/// that users see.
const CHARTED_KEYWORDS: [&str; 9] = [
    "rivate memory",
    "CPU at rest",
    "Ready",
    "The same",
    "Deleted",
    "ConfigMap",
    "summary",
    "to serving",
    "to traffic",
];

struct Measurement {
    name: String,
    /// Begins with `upstream` or `ours`, or is `floor`.
    subject: String,
    /// Sorted.
    samples: Vec<f64>,
}

#[derive(Default)]
pub(crate) struct Results(Vec<Measurement>);

impl Measurement {
    fn median(&self) -> f64 {
        self.samples[self.samples.len() / 2].midpoint(self.samples[(self.samples.len() - 1) / 2])
    }

    fn text(&self) -> String {
        let round = |value: f64| {
            format!(
                "{value:.0$}",
                if value >= 100.0 {
                    0
                } else if value >= 10.0 {
                    1
                } else {
                    3
                }
            )
        };
        match self.samples[..] {
            [least, .., most] => format!(
                "{} ({} to {})",
                round(self.median()),
                round(least),
                round(most)
            ),
            _ => round(self.median()),
        }
    }
}

impl Results {
    /// Adds samples to the measurement of this name and subject, and prints them.
    pub(crate) fn add(
        &mut self,
        name: &str,
        subject: &str,
        samples: impl IntoIterator<Item = f64>,
    ) {
        let mut samples: Vec<_> = samples.into_iter().collect();
        samples.sort_by(f64::total_cmp);
        let measurement = Measurement {
            name: name.into(),
            subject: subject.into(),
            samples,
        };
        eprintln!("{name}, {subject}: {}", measurement.text());
        match self
            .0
            .iter_mut()
            .find(|known| known.name == name && known.subject == subject)
        {
            Some(known) => {
                known.samples.extend(measurement.samples);
                known.samples.sort_by(f64::total_cmp);
            }
            None => self.0.push(measurement),
        }
    }

    /// The ratio of our median to the best of upstream's medians.
    fn ratio(&self, measurement: &Measurement) -> Option<f64> {
        let theirs = self.0.iter().filter(|other| {
            other.name == measurement.name && other.subject.starts_with("upstream")
        });
        let better = if measurement.name.ends_with("a second") {
            f64::max
        } else {
            f64::min
        };
        let best = theirs
            .map(Measurement::median)
            .reduce(better)
            .filter(|best| *best > 0.0)?;
        measurement
            .subject
            .starts_with("ours")
            .then(|| measurement.median() / best)
    }

    fn by_name(&self) -> Vec<&Measurement> {
        let mut all: Vec<_> = self.0.iter().collect();
        all.sort_by_key(|measurement| {
            self.0
                .iter()
                .position(|first| first.name == measurement.name)
        });
        all
    }

    pub(crate) fn table(&self) -> String {
        let row = |measurement: &Measurement| {
            let ratio = self
                .ratio(measurement)
                .map(|ratio| format!("{ratio:.3}"))
                .unwrap_or_default();
            format!(
                "| {} | {} | {} | {ratio} |\n",
                measurement.name,
                measurement.subject,
                measurement.text()
            )
        };
        let rows: String = self.by_name().into_iter().map(row).collect();
        format!(
            "| Figure | Of | Median (least to most) | Ours ÷ upstream |\n|---|---|---|---|\n{rows}"
        )
    }

    pub(crate) fn chart(&self) -> String {
        let is_charted = |measurement: &&Measurement| {
            CHARTED_KEYWORDS
                .iter()
                .any(|words| measurement.name.contains(words))
        };
        let ratios = self
            .by_name()
            .into_iter()
            .filter(is_charted)
            .filter_map(|measurement| Some((measurement, self.ratio(measurement)?)));
        let bar = |((measurement, ratio), row): ((&Measurement, f64), u32)| {
            let y = row * 18;
            let width = ratio.min(1.2) * 300.0;
            format!(
                "<text x='450' y='{y}' text-anchor='end'>{}, {}</text><rect x='460' y='{}' width='{width:.0}' height='12' \
                 fill='#3b7dd8'/><text x='{:.0}' y='{y}'>{ratio:.3}</text>\n",
                measurement.name,
                measurement.subject,
                y - 11,
                width + 465.0
            )
        };
        let bars: Vec<_> = ratios.zip(2..).map(bar).collect();
        let height = bars.len() * 18 + 36;
        format!(
            "<svg xmlns='http://www.w3.org/2000/svg' width='880' height='{height}' font-family='sans-serif' font-size='12'>\n\
             <rect width='100%' height='100%' fill='white'/><path d='M760 20V{height}' stroke='gray'/>\
             <text x='760' y='14' text-anchor='middle'>upstream = 1</text>\n{}</svg>\n",
            bars.concat()
        )
    }
}
