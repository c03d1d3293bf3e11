"""The Streamlit pages. They hold no analytics of their own."""
