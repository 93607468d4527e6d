-- The C-indices to report: nested or external, beside the clinical baseline and the selection score.
SELECT
    e.cohort, e.model, e.kind, e.n_patients AS n, e.n_events AS events,
    e.c_index, e.c_low, e.c_high,
    d.difference AS over_clinical,
    s.c_index AS selection
FROM evaluation e
LEFT JOIN c_differences d ON (d.cohort, d.model, d.baseline) = (e.cohort, e.model, 'clinical')
LEFT JOIN evaluation s ON (s.cohort, s.model, s.kind) = (e.cohort, e.model, 'selection')
WHERE e.kind != 'selection' AND e.model LIKE 'hpc%'
ORDER BY e.model, e.kind DESC, e.cohort
