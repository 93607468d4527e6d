-- The C-index on each cohort, with the chosen resolution and penalty.
SELECT cohort, endpoint, kind, n_patients, n_events, c_index, c_low, c_high, resolution, alpha
FROM evaluation JOIN (SELECT endpoint, resolution, alpha FROM chosen_model) USING (endpoint)
ORDER BY kind DESC, cohort
