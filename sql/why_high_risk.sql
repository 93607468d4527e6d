-- What each HPC adds to one patient's log hazard under the final models. Takes `--set patient=ID`.
SELECT
    cohort, patient_id, model, log_hazard, risk_group, is_uncertain, is_training, hpc, shap,
    fraction, typical_fraction, caution, label
FROM final.shap_values
JOIN final.risk_scores USING (cohort, patient_id, model)
JOIN final.hpc_compositions USING (cohort, patient_id, hpc)
JOIN (
    SELECT cohort, hpc, median(fraction) AS typical_fraction FROM final.hpc_compositions GROUP BY ALL
) USING (cohort, hpc)
LEFT JOIN final.hpc_cautions USING (hpc)
LEFT JOIN (SELECT hpc, label FROM final.hpc_labels) USING (hpc)
WHERE lower(patient_id) = lower($patient)
ORDER BY cohort, model, shap DESC, hpc
