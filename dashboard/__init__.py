"""Streamlit pages that only read the store."""
