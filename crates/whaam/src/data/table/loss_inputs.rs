//! Feeds the inputs that a custom loss adds, each from the column of its name.
//!
//! They are set apart before the model's own inputs are wired. So the model gets the other columns as
//! it would under any loss, be they numbers, texts or pictures, and an export records only those.

use whaam_ir::{DType, Port, bail};

use crate::Result;
use crate::data::table::Encoder;
use crate::data::table::wiring::{Wiring, element_count, fills, row_shape};

impl<'a> Encoder<'a> {
    /// Takes the loss's inputs that have a column out of the ports, and their columns out of those
    /// that feed the model, unless it needs them too.
    pub(super) fn set_loss_inputs_apart(&mut self) -> Result<Vec<Wiring<'a>>> {
        let table = &self.source.table;
        let is_of_loss = |port: &Port| !self.model.document.has_input(&port.name);
        let mut apart = Vec::new();
        if !self.ports.iter().any(|port| is_of_loss(port) && table.has(&port.name)) {
            return Ok(apart);
        }

        let shapes = table.first_shapes()?;
        let mut others = Vec::new();
        for &port in &self.ports {
            match table.column(&port.name) {
                Ok(column) if is_of_loss(port) && takes_cell(port, &shapes[column]) => {
                    apart.push(Wiring { port, columns: vec![column] });
                }
                _ => others.push(port),
            }
        }

        let count_in = |columns: &[usize]| -> usize {
            columns.iter().map(|&column| element_count(&shapes[column])).sum()
        };
        let needed: Option<usize> = others.iter().try_fold(0_usize, |sum, port| {
            Some(sum.saturating_add(element_count(&row_shape(port)?)))
        });
        let for_others = |columns: &[usize]| {
            let mut columns = columns.to_vec();
            if needed != Some(count_in(&columns)) {
                for wiring in &apart {
                    if let Some(last) = columns.iter().rposition(|&one| one == wiring.columns[0]) {
                        columns.remove(last);
                    }
                }
            }
            columns
        };

        let chosen_columns = self.chosen_columns.as_deref().map(for_others);
        // Columns that the user lists for all inputs are dealt out in order, whatever their names.
        if self.source.data.columns.is_some()
            && let Some(chosen) = &chosen_columns
            && needed.is_some_and(|needed| count_in(chosen) > needed)
        {
            return Ok(Vec::new());
        }
        if self.source.data.columns.is_none()
            && let Some(lacking) = others.iter().find(|port| is_of_loss(port) && fills_one(port))
            && let Err(error) = table.column(&lacking.name)
        {
            bail!(Data, "{error}. The loss has an input of that name");
        }

        let mut candidates = self.candidate_columns.clone();
        candidates.retain(|&column| !table.is_index(column));
        let kept = for_others(&candidates);
        if chosen_columns.is_none()
            && let Some(shared) = apart.iter().find(|wiring| kept.contains(&wiring.columns[0]))
        {
            self.examples.warnings.push(format!(
                "the column '{}' feeds the model as well as the loss, since the model would lack one \
                 without it. Name the model's columns if that is meant",
                shared.port.name
            ));
        }
        self.candidate_columns.retain(|&column| table.is_index(column) || kept.contains(&column));
        self.chosen_columns = chosen_columns;
        self.ports = others;
        Ok(apart)
    }

    /// Adds the inputs that were set `apart` to the examples, whose inputs then follow `all_ports`.
    pub(super) fn encode_loss_inputs(
        &mut self,
        apart: &[Wiring<'_>],
        all_ports: &[Port],
    ) -> Result<()> {
        if apart.is_empty() {
            return Ok(());
        }
        let table = &self.source.table;
        let shapes = table.first_shapes()?;
        for wiring in apart {
            let marks = self.marks.or(table.mark_evidence(&wiring.columns));
            self.encode_wiring(wiring, &shapes, marks)?;
            self.examples.warnings.extend(table.caution(wiring.columns[0]));
        }
        let columns: Vec<_> = apart.iter().map(|wiring| wiring.columns[0]).collect();
        self.examples.notes.push(format!("Feeding the loss from {}", table.list_names(&columns)));
        self.examples.holds_users_numbers |= self.ports.is_empty();
        // A checkpoint's hash of the data depends on this order.
        self.examples
            .inputs
            .sort_by_key(|input| all_ports.iter().position(|port| port.name == input.port.name));
        Ok(())
    }
}

/// Whether a cell of this `shape` is one whole example of `port`.
fn takes_cell(port: &Port, shape: &[usize]) -> bool {
    let is_list = !shape.is_empty();
    port.ty.dtype == DType::String
        || (fills(port, element_count(shape)) && (is_list || row_shape(port).is_some()))
}

/// Whether an example of `port` is a single number.
fn fills_one(port: &Port) -> bool {
    row_shape(port).is_some_and(|shape| element_count(&shape) == 1)
}
