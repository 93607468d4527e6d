-- Patients without a risk score, with their slides and tiles.
SELECT
    cohort,
    patient_id,
    count(slide_id) AS slides,
    coalesce(sum(n_tiles), 0) AS tiles,
    string_agg(DISTINCT status, ', ' ORDER BY status) AS slide_statuses
FROM (
    FROM patients ANTI JOIN (FROM final.risk_scores WHERE model = 'hpc') USING (cohort, patient_id)
)
LEFT JOIN slides USING (cohort, patient_id)
GROUP BY ALL
ORDER BY cohort, patient_id
