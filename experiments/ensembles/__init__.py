"""The deep-ensemble and mixup study of Rahaman and Thiery (2021)."""
