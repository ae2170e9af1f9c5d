//! Feeds a model from a column of clips, each of which has labels as any other example does.

use crate::Result;
use crate::data::clips::{ClipColumn, features_for};
use crate::data::table::{Encoder, TableSource};

impl Encoder<'_> {
    /// Adds every input to the examples, from the clips in `column`.
    pub(super) fn encode_clips(&mut self, column: usize) -> Result<()> {
        let TableSource { data, table, folder, .. } = self.source;
        let source =
            ClipColumn { table, column, folder, features: features_for(data, self.model)? };
        let clips = source.feed(&self.ports, &mut self.examples)?;

        let overlong = source.overlong_rows(&clips).count();
        if overlong > 0 {
            self.examples.warnings.push(format!(
                "{overlong} of {} clips are longer than {:.1} s, and the model hears only that much",
                table.count(),
                source.most_seconds()
            ));
        }
        Ok(())
    }
}
