//! Keeps what looks like a secret out of command lines.

const HINTS: [&str; 7] = ["pass", "pwd", "secret", "token", "key", "credential", "auth"];
const LEFT_OUT: &str = "[left-out]";

pub fn sounds_secret(name: &str) -> bool {
    let name = name.to_lowercase();
    HINTS.iter().any(|hint| name.contains(hint))
}

/// Leaves out what follows `NAME=`, `NAME:` or `--NAME` where the name sounds secret, the pair after `-u`, and `USER:PASSWORD@`.
pub fn without_secrets<'a>(words: impl IntoIterator<Item = &'a str>) -> Vec<String> {
    let mut before = "";
    let clean = |word: &'a str| {
        let flag = std::mem::replace(&mut before, word);
        let is_announced =
            flag.starts_with('-') && !flag.contains(['=', ' ']) && sounds_secret(flag) && !word.starts_with('-');
        if is_announced || ["-u", "--user"].contains(&flag) && word.contains(':') {
            return LEFT_OUT.to_owned();
        }
        let word = match word.rsplit_once('@').filter(|(start, _)| start.contains(':')) {
            Some((start, host)) => {
                format!("{}{LEFT_OUT}@{host}", start.split_inclusive(['=', ':']).next().unwrap_or_default())
            }
            None => word.to_owned(),
        };
        // A word may be a whole script, with flags of its own.
        let announces = |part: &&str| {
            sounds_secret(part) && (part.ends_with(['=', ':']) || part.starts_with('-') && part.ends_with(' '))
        };
        let parts: Vec<_> = word.split_inclusive(['=', ':', ' ', '/']).collect();
        parts.iter().position(announces).map_or(word.clone(), |last| parts[..=last].concat() + LEFT_OUT)
    };
    words.into_iter().map(clean).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn secrets_go_and_the_rest_stays() {
        let line = "ro root=/dev/sda1 rd.iscsi.password=hunter2 netroot=iscsi:me:hunter2@host --token hunter2 -x \
                    opts=user=me,pass=hunter2 https://me:hunter2@host/a";
        assert_eq!(
            super::without_secrets(line.split(' ')).join(" "),
            "ro root=/dev/sda1 rd.iscsi.password=[left-out] netroot=[left-out]@host --token [left-out] -x \
             opts=user=me,pass=[left-out] https:[left-out]@host/a"
        );
        let words = [
            "https://me:hunter2@host/?token=hunter2",
            "Authorization: Bearer hunter2",
            "-u",
            "me:hunter2",
            "x --password hunter2",
        ];
        assert!(!super::without_secrets(words).concat().contains("hunter2"));
    }
}
