//! Keeps what looks like a secret out of command lines.

const HINTS: [&str; 7] = ["pass", "pwd", "secret", "token", "key", "credential", "auth"];
const LEFT_OUT: &str = "[left-out]";

pub fn sounds_secret(name: &str) -> bool {
    let name = name.to_lowercase();
    HINTS.iter().any(|hint| name.contains(hint))
}

/// Leaves out the value of `NAME=VALUE` and `--NAME VALUE` where the name sounds secret, and all of `USER:PASSWORD@`.
pub fn without_secrets<'a>(words: impl IntoIterator<Item = &'a str>) -> Vec<String> {
    let mut follows_secret = false;
    let clean = |word: &str| {
        let is_flag = word.starts_with('-');
        let was_announced =
            std::mem::replace(&mut follows_secret, is_flag && !word.contains('=') && sounds_secret(word));
        let assignment = word.match_indices('=').map(|(at, _)| &word[..=at]).find(|start| sounds_secret(start));
        match (assignment, word.rsplit_once('@').filter(|(before, _)| before.contains(':'))) {
            _ if was_announced && !is_flag => LEFT_OUT.to_owned(),
            (_, Some((before, host))) => {
                format!("{}{LEFT_OUT}@{host}", before.split_inclusive(['=', ':']).next().unwrap_or_default())
            }
            (Some(start), _) => format!("{start}{LEFT_OUT}"),
            _ => word.to_owned(),
        }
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
    }
}
