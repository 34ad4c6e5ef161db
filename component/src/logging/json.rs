//! The JSON log format: one flat object a line.

use std::fmt;

use serde_json::{Map, Value};
use tracing::{Event, Subscriber};
use tracing_subscriber::fmt::format::{Format, Json, JsonFields, Writer};
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormattedFields};
use tracing_subscriber::registry::LookupSpan;

/// tracing-subscriber's JSON line, with the fields of the enclosing spans added at its top level, where log filters
/// look for `pod` or `service`. Each key appears once: the event's value wins, and then the innermost span's.
pub(super) struct FlatJson(Format<Json>);

impl FlatJson {
    pub(super) fn new() -> Self {
        let format = Format::default()
            .json()
            .flatten_event(true)
            .with_target(false)
            .with_current_span(false)
            .with_span_list(false);
        Self(format)
    }
}

impl<S> FormatEvent<S, JsonFields> for FlatJson
where
    S: Subscriber + for<'a> LookupSpan<'a>,
{
    fn format_event(
        &self,
        context: &FmtContext<'_, S, JsonFields>,
        mut writer: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        let Some(scope) = context.event_scope() else {
            return self.0.format_event(context, writer, event);
        };
        let mut span_fields = Map::new();
        for span in scope.from_root() {
            if let Some(fields) = span.extensions().get::<FormattedFields<JsonFields>>() {
                span_fields.extend(parse_object(&fields.fields));
            }
        }
        let mut line = String::new();
        self.0
            .format_event(context, Writer::new(&mut line), event)?;
        let event_fields = parse_object(&line);
        span_fields.retain(|key, _| !event_fields.contains_key(key));

        // Appending to the text keeps the timestamp, level and message first.
        writer.write_str(line.trim_end().strip_suffix('}').ok_or(fmt::Error)?)?;
        for (key, value) in span_fields {
            write!(writer, ",{}:{value}", Value::from(key))?;
        }
        writeln!(writer, "}}")
    }
}

fn parse_object(json: &str) -> Map<String, Value> {
    serde_json::from_str(json).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use serde_json::json;
    use tracing::{Instrument, info_span, warn};
    use tracing_subscriber::prelude::*;

    use super::*;
    use crate::Tasks;

    #[tokio::test]
    async fn span_fields_are_at_the_top_level_and_each_key_appears_once() {
        let log = tempfile::NamedTempFile::new().unwrap();
        let layer = tracing_subscriber::fmt::layer()
            .with_writer(Arc::new(log.reopen().unwrap()))
            .fmt_fields(JsonFields::new())
            .event_format(FlatJson::new());
        let _subscriber =
            tracing::subscriber::set_default(tracing_subscriber::registry().with(layer));

        let pod = info_span!("pod", pod = "default/web", uid = "1", volume = "outer");
        let task = async {
            let _volume = info_span!("volume", volume = "data").entered();
            warn!(uid = "2", name = "x", "inside");
        };
        let tasks = Tasks::on_this_runtime();
        let handle = tasks.spawn_finite("log-test", task.instrument(pod));
        handle.await.unwrap();
        warn!("outside");

        let expected = [
            json!({"level": "WARN", "message": "inside", "name": "x", "pod": "default/web", "uid": "2", "volume": "data"}),
            json!({"level": "WARN", "message": "outside"}),
        ];
        let text = std::fs::read_to_string(log.path()).unwrap();
        assert_eq!(text.lines().count(), expected.len(), "{text}");
        for (line, expected) in text.lines().zip(expected) {
            let mut fields = parse_object(line);
            assert_eq!(line.matches("\":").count(), fields.len(), "{line}");
            assert!(fields.remove("timestamp").is_some(), "{line}");
            assert_eq!(Value::Object(fields), expected);
        }
    }
}
