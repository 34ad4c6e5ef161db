//! Reads `ExecStart` as a unit's files spell it, with its quotes, variables and specifiers left for systemd.

use super::running_kubelet::is_kubelet;

/// An `ExecStart` that runs a kubelet, perhaps through a wrapper such as `nice`.
#[derive(Debug, PartialEq)]
pub(super) struct KubeletCommand {
    before: String,
    pub(super) program: String,
    after: String,
}

impl KubeletCommand {
    /// `None` if no word before the first long flag names a kubelet.
    pub(super) fn parse(command: &str) -> Option<Self> {
        let mut offset = 0;
        for word in command.split_inclusive(char::is_whitespace) {
            if word.starts_with("--") {
                break;
            }
            // systemd's own prefixes, such as `-` to ignore a failure, come before the program.
            let unprefixed = word.trim_start_matches(['-', ':', '+', '!', '"', '\'']);
            let program = unprefixed.trim_end().trim_end_matches(['"', '\'']);
            if is_kubelet(program) {
                let start = offset + word.len() - unprefixed.len();
                return Some(Self {
                    before: command[..start].to_owned(),
                    program: program.to_owned(),
                    after: command[start + program.len()..].to_owned(),
                });
            }
            offset += word.len();
        }
        None
    }

    pub(super) fn with_program(&self, program: &str) -> String {
        format!("{}{program}{}", self.before, self.after)
    }
}

/// The values that a file gives a key of its `[Service]` section, in order.
pub(super) fn service_values(file: &str, key: &str) -> Vec<String> {
    let mut values = Vec::new();
    let mut is_in_service = false;
    let mut line = String::new();
    let parts = file.trim_start_matches('\u{feff}').lines().map(str::trim);
    // The empty line ends a continuation that the file leaves open.
    for part in parts
        .filter(|part| !part.starts_with(['#', ';']))
        .chain([""])
    {
        if let Some(continued) = part.strip_suffix('\\') {
            line = line + continued + " ";
            continue;
        }
        let whole = std::mem::take(&mut line) + part;
        if whole.starts_with('[') {
            is_in_service = whole == "[Service]";
        } else if let Some((name, value)) = whole.split_once('=')
            && is_in_service
            && name.trim() == key
        {
            values.push(value.trim().to_owned());
        }
    }
    values
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn continuations_comments_and_line_endings_are_read_as_systemd_does() {
        let file = "[Unit]\nExecStart=no\n[Service]\nExecStartPre=no\nExecStart=\n\
                    ExecStart = /k --a \\\n# --old \\\n  $B \\\n";
        for text in [
            file.to_owned(),
            format!("\u{feff}{}", file.replace('\n', "\r\n")),
        ] {
            assert_eq!(service_values(&text, "ExecStart"), ["", "/k --a  $B"]);
        }
    }

    #[test]
    fn only_the_kubelet_is_replaced() {
        let replaced = |command| Some(KubeletCommand::parse(command)?.with_program("OURS"));
        let cases = [
            ("/usr/bin/kubelet", "OURS"),
            ("-/opt/kubelet\t$A --x=%H", "-OURS\t$A --x=%H"),
            ("/bin/nice -n 5 kubelet --a", "/bin/nice -n 5 OURS --a"),
            ("sh -c 'exec /kubelet --a'", "sh -c 'exec OURS --a'"),
            ("\"/usr/bin/kubelet\" --a", "\"OURS\" --a"),
        ];
        for (command, expected) in cases {
            assert_eq!(replaced(command).as_deref(), Some(expected));
        }
        for command in [
            "",
            "/bin/kubelet-wrapper",
            "/start --root-dir /var/lib/kubelet",
        ] {
            assert_eq!(replaced(command), None);
        }
    }
}
